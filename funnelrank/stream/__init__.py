"""Which rows make up which batch, and how a worker gets them in time. No torch."""
