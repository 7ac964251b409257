"""The vocabularies in which pods ask for cards. Only this package knows another system's names."""
