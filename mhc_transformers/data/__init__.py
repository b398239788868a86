"""From a user's data to windows of token ids."""
