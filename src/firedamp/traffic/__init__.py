"""What is sent and when. Nothing here touches the network."""
