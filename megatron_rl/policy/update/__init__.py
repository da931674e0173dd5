"""An update of the weights, as a list of stages that add columns and then minibatches that train."""
