"""GLM-5.3-Flash: linear attention, sparse latent attention, hyper-connections and experts."""
