"""What every service needs: settings, gRPC, membership, health, metrics and logs."""
