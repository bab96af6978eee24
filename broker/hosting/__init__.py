"""This broker's replicas: keeping them as the catalog says, and looking after their disk."""
