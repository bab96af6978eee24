"""A topic's partition: its state machine (`machine.py`), and the parts that serve it (`service.py`)."""
