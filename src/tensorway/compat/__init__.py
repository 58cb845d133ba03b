"""Drop-ins: programs written for other libraries run on Tensorway through these."""
