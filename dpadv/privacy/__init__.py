"""The parts of the private mechanism. Each module can be read and audited alone."""
