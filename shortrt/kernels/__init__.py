"""The kernels of models, of language models and of the copies of arrays, and the language of all of them."""
