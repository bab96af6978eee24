"""Consumer groups as a client takes part in them, and manages them."""
