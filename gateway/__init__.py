"""The front door: listeners, routing to leaders, and the client. Importing this package loads none of them."""
