"""Pure, differentiable update rules, and the rules that wrap them."""
