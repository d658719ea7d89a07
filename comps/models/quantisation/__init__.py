"""What a checkpoint's configuration says of its quantised weights. No tensor is read here."""
