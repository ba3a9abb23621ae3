"""A file for each family of language models. docs/extending.md adds one."""
