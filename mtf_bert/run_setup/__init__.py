"""From flags and a run folder to a frozen `RunPlan`: what is resumed, with which model, for how many steps."""
