"""transformers' `generate`, with our decoding loop."""
