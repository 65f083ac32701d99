"""The drop-in for yolov5 and its forks: their three AutoAnchor functions, and the patch that installs them."""
