"""Language models: their families, their checkpoints and tokenizers, and the generation of text."""
