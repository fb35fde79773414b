# docker compose -f docker-compose.yml -f docker-compose.gpu.yml up
services:
  worker:
    command: [worker, --device, cuda, --data-parallel-size, "0"]
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
