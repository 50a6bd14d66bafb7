"""ViLEM: a dual encoder that also learns to find and correct edited words."""
