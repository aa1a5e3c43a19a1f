"""Reads and writes Hugging Face image models. Only these modules and their source import `transformers`."""
