"""Starting and stopping a broker, and wiring its parts together."""
