nodes:
  - name: node-3
    cards:
      - {model: Tesla T4, memory: 15360Mi, count: 8}
