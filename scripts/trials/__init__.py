"""Running a model through shortrt in a child process, and comparing its results with the expected ones."""
