"""An HTTP service over an exported file. It never imports torch, the networks or the models."""
