"""Turns a recipe's torch calls into flat ATen graphs, ready for lowering."""
