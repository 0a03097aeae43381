"""Servers beside trainers, and small servers beside each other."""

PROMPT, TOKENS, VOCABULARY = 512, 8, 32000
"""Every language model's server reads such a prompt, gives a first token, and then `TOKENS` more."""
