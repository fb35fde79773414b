"""A model's text side: tokenizer, chat template, tool formats and grammars."""
