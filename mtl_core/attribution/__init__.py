"""Attribution of predictions: saliency maps, and the nearest training images."""
