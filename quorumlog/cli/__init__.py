"""The command line. Client commands start fast: only a command that needs trio or pydantic imports them."""
