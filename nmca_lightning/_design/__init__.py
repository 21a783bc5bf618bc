"""Which rows are independent of each other, and every split that follows from that."""
