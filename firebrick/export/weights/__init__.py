"""Where a recipe's weights come from: the model, a checkpoint or its initialisers."""
