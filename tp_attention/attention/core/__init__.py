"""The one differentiable attention core, its masks, and the choice of its backend."""
