"""One encode, from tokens to conditioning. Start at `engine.Engine.encode`."""
