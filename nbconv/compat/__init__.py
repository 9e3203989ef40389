"""The arguments, defaults and shape rules of retired frameworks, translated onto nbconv's operators."""
