"""Starting SGLang processes on this node and on others, and keeping them running."""
