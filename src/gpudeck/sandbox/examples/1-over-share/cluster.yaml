nodes:
  - name: node-1
    cards:
      - {model: Tesla P4, memory: 7611Mi, count: 4}
