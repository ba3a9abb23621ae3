"""Running a build beside its reference: one maker of inputs, one comparison and one verdict for every front end."""
