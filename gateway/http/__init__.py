"""The HTTP listener: JSON in and out, translated onto one shared client."""
