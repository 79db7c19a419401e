"""OpenAI's endpoints on transformers' server: each field is honoured, or refused by its name."""
