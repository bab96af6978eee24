"""The settings of a broker and of a gateway."""
