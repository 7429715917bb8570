"""Text in and out of a language model: its tokenizer, its chat template, and generation."""
