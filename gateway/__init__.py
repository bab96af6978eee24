"""Serves clients: the listeners, and the routing to leaders. Importing this package loads none of them."""
