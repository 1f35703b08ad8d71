workspace(name = "tf_crobust_workspace")
