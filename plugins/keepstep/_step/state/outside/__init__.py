"""What the user's code keeps outside the model."""
