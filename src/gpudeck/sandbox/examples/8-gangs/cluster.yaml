nodes:
  - name: node-7
    count: 2
    cards:
      - {model: NVIDIA H100 80GB HBM3, memory: 81559Mi, count: 2}
