"""What all listeners share: who gets in, what each caller may ask, and which broker answers it."""
