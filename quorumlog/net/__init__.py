"""Connections: sockets, TLS, framing and the handshake, for clients and brokers alike."""
