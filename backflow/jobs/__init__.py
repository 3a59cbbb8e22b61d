"""Job specifications, their planning and their runners."""
