"""Reading and writing anchors: built models, model files, checkpoints, exports, and text for inference runtimes."""
