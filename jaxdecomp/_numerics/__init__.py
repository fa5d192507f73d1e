"""Small numerical building blocks. They know nothing of operators or results."""
