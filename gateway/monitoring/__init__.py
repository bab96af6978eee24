"""The metrics that brokers and gateways share, and how the HTTP thread asks for them."""
