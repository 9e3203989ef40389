"""The filters of `nbconv.ndimage`: what each one is, and the one planner that serves them all."""
