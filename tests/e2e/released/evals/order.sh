#!/bin/sh
echo "Order ${EVALQ_ARG_id:?} has shipped."
